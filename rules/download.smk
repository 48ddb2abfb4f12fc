rule download:
    output:
        str(MODEL.source),
    log:
        "logs/{model}/download.log",
    """Find the source's files, and fetch those that are needed."""
    localrule: True  # compute nodes are often offline
    conda:
        ENVIRONMENT
    params:
        recipe=RUN.model_recipe,
        arguments=RUN.download_arguments,
    shell:
        "{RUN.scripts}download.py {params.arguments} --digests {places.DIGESTS} -o {output:q} &> {log:q}"


rule unavailable:
    output:
        str(MODEL.file("unavailable")),
    log:
        "logs/{model}/unavailable.log",
    retries: 0
    """Fail for one model whose source cannot be read, while the others go on."""
    localrule: True
    conda:
        ENVIRONMENT
    params:
        reason=RUN.why_unavailable,
    shell:
        "echo error: {params.reason:q} > {log:q}; exit 2"
