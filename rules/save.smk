# Stream the weights into a staging folder.
rule save:
    input:
        ancient(str(MODEL.index)),
        str(RESULT.plan),
    output:
        str(RESULT.saved),
    log:
        "logs/{model}/{format}/{dtype}/save.log",
    group:
        "convert"
    conda:
        ENVIRONMENT
    threads: needs.threads
    resources:
        mem_mb=needs.save_memory,
        runtime=needs.minutes("save"),
    params:
        recipe=RUN.build_recipe,
        result=RESULT.key,
    shell:
        "{RUN.scripts}save.py {input:q} --result {params.result:q} --threads {threads} &> {log:q}"
