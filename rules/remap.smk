# Plan each output tensor, or refuse.
rule remap:
    input:
        str(SOURCE.index_json),
    output:
        str(BUILD.plan),
    log:
        "logs/{model}/{format}/{dtype}/remap.{source}-{recipe}.log",
    localrule: True  # quicker than any queue
    conda:
        ENVIRONMENT
    params:
        command=FUNCTIONS.command("remap"),
    shell:
        "{params.command} {input:q} -o {output:q} &> {log:q}"
