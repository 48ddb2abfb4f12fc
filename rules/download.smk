# Find the source's files, and fetch those that are needed.
rule download:
    output:
        str(MODEL.source),
    log:
        "logs/{model}/download.log",
    localrule: True  # compute nodes are often offline
    conda:
        ENVIRONMENT
    params:
        script=RUN.script("download"),
        recipe=RUN.model_recipe,
        arguments=RUN.download_arguments,
    shell:
        "{params.script} {params.arguments} -o {output:q} &> {log:q}"


# Fail for one model whose source cannot be read, while the others go on.
rule unavailable:
    output:
        str(MODEL.file("unavailable")),
    log:
        "logs/{model}/unavailable.log",
    retries: 0
    localrule: True
    conda:
        ENVIRONMENT
    params:
        reason=RUN.why_unavailable,
    shell:
        "echo error: {params.reason:q} > {log:q}; exit 2"
