rule remap:
    input:
        ancient(str(MODEL.index)),  # the recipe tracks its content; a source that only moved rebuilds nothing
    output:
        str(RESULT.plan),
    log:
        "logs/{model}/{format}/{dtype}/remap.log",
    """Plan each output tensor, or refuse."""
    localrule: True  # quicker than any queue
    conda:
        ENVIRONMENT
    params:
        recipe=RUN.build_recipe,
        arguments=RUN.remap_arguments,
    shell:
        "{RUN.scripts}remap.py {input:q} {params.arguments} -o {output:q} &> {log:q}"
