# Plan each output tensor, or refuse.
rule remap:
    input:
        str(MODEL.index),
    output:
        str(RESULT.plan),
    log:
        "logs/{model}/{format}/{dtype}/remap.log",
    localrule: True  # quicker than any queue
    conda:
        ENVIRONMENT
    params:
        script=RUN.script("remap"),
        recipe=RUN.build_recipe,
        arguments=RUN.remap_arguments,
    shell:
        "{params.script} {input:q} {params.arguments} -o {output:q} &> {log:q}"
