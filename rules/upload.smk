rule upload:
    input:
        RUN.repo_results,
    output:
        str(places.receipt("{repo}")),
    log:
        "logs/{repo}.upload.log",
    """Push a repo's verified results as one commit."""
    localrule: True  # compute nodes are often offline
    conda:
        ENVIRONMENT
    params:
        hub=RUN.hub,
        arguments=RUN.upload_arguments,
    shell:
        "{RUN.scripts}upload.py {wildcards.repo:q} {params.arguments} -o {output:q} &> {log:q}"
