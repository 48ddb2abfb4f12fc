# Read every header, and check that the files make one whole model.
rule load:
    input:
        str(SOURCE.source_json),
    output:
        index_json=str(SOURCE.index_json),
        size_json=str(SOURCE.size),
    log:
        "logs/{model}/load.{source}.log",
    localrule: True  # quicker than any queue
    conda:
        ENVIRONMENT
    params:
        command=FUNCTIONS.command("load"),
    shell:
        "{params.command} {input:q} --size {output.size_json:q} -o {output.index_json:q} &> {log:q}"
