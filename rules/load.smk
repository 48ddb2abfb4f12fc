# Read every header, and check that the files make one whole model.
rule load:
    input:
        str(MODEL.source),
    output:
        tensors=str(MODEL.index),
        extent=str(MODEL.size),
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
        "{params.script} {input:q} {params.arguments} --size {output.extent:q} -o {output.tensors:q} &> {log:q}"
