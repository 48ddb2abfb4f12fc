# Stream the weights into a staging folder.
rule save:
    input:
        str(MODEL.index),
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
        script=RUN.script("save"),
        recipe=RUN.build_recipe,
        result=RESULT.key,
    shell:
        "{params.script} {input:q} --result {params.result:q} --threads {threads} &> {log:q}"
