# Find the source's files, and fetch those that are needed.
rule download:
    output:
        source=str(SOURCE.source_json),
        snapshot=str(SOURCE.snapshot),
    log:
        "logs/{model}/download.{source}.log",
    localrule: True  # compute nodes are often offline
    conda:
        ENVIRONMENT
    params:
        command=FUNCTIONS.command("download"),
    shell:
        "{params.command} --snapshot {output.snapshot:q} -o {output.source:q} &> {log:q}"


# Fail for one model whose source cannot be read, while the others go on.
rule unavailable:
    output:
        str(paths.unavailable("{model}")),
    log:
        "logs/{model}/unavailable.log",
    retries: 0
    localrule: True
    conda:
        ENVIRONMENT
    params:
        reason=FUNCTIONS.why_unavailable,
    shell:
        "echo error: {params.reason:q} > {log:q}; exit 2"
