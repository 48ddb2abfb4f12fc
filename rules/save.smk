# Stream the weights into a staging folder, unless the published ones are what the plan would give.
rule save:
    input:
        str(SOURCE.index_json),
        str(BUILD.plan),
    output:
        str(BUILD.saved),
    log:
        "logs/{model}/{format}/{dtype}/save.{source}-{recipe}-{build}.log",
    priority: needs.save_priority
    group:
        "convert"
    conda:
        ENVIRONMENT
    threads: THREADS
    resources:
        mem_mb=needs.save_memory,
        runtime=needs.minutes("save"),
    params:
        command=FUNCTIONS.command("save"),
    shell:
        "{params.command} {input:q} --record {output:q} --threads {threads} &> {log:q}"
