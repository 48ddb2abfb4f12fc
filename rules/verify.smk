# Prove the build right.
rule verify:
    input:
        records=[str(SOURCE.index_json), str(BUILD.plan)],
        saved=str(BUILD.saved),
    output:
        str(BUILD.verified),
    log:
        "logs/{model}/{format}/{dtype}/verify.{source}-{recipe}-{build}-{level}-{check}.log",
    priority: 2  # before the next save, so that few results are on disk twice
    group:
        "convert"
    conda:
        ENVIRONMENT
    threads: THREADS
    resources:
        mem_mb=needs.verify_memory,
        runtime=needs.minutes("verify"),
    params:
        command=FUNCTIONS.command("verify"),
    shell:
        "{params.command} {input.records:q} --record {output:q} --threads {threads} &> {log:q}"
