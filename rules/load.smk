rule load:
    input:
        str(MODEL.source),
    output:
        tensors=str(MODEL.index),
        extent=str(MODEL.size),
    log:
        "logs/{model}/load.log",
    """Read every header, and check that the files make one whole model."""
    localrule: True  # quicker than any queue
    conda:
        ENVIRONMENT
    params:
        recipe=RUN.model_recipe,
        arguments=RUN.load_arguments,
    shell:
        "{RUN.scripts}load.py {input:q} {params.arguments} --size {output.extent:q} -o {output.tensors:q} &> {log:q}"
