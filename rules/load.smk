# Read every header, and check that the files make one whole model.
rule load:
    input:
        str(MODEL.source),
    output:
        index_json=str(MODEL.index),
        size_json=str(MODEL.size),
    log:
        "logs/{model}/load.log",
    localrule: True  # quicker than any queue
    conda:
        ENVIRONMENT
    params:
        script=RUN.script("load"),
        recipe=RUN.model_recipe,
        arguments=RUN.load_arguments,
    shell:
        "{params.script} {input:q} {params.arguments} --size {output.size_json:q} -o {output.index_json:q} &> {log:q}"
