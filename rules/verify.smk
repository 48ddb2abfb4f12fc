# Prove the staged folder right, then swap it into results/.
rule verify:
    input:
        records=[str(MODEL.index), str(RESULT.plan)],
        saved=str(RESULT.saved),
    output:
        str(RESULT.verified),
    log:
        "logs/{model}/{format}/{dtype}/verify.log",
    priority: 1  # before the next save, so that few results are on disk twice
    group:
        "convert"
    conda:
        ENVIRONMENT
    threads: needs.threads
    resources:
        mem_mb=needs.verify_memory,
        runtime=needs.minutes("verify"),
    params:
        script=RUN.script("verify"),
        recipe=RUN.check_recipe,
        result=RESULT.key,
        level=RUN.matrix.level,
    shell:
        "{params.script} {input.records:q} --result {params.result:q} --level {params.level}"
        " --threads {threads} &> {log:q}"
