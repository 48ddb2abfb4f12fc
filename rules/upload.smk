# Push a repo's verified results as one commit.
rule upload:
    input:
        RUN.repo_results,
    output:
        str(places.receipt("{repo}")),
    log:
        "logs/{repo}.upload.log",
    localrule: True  # compute nodes are often offline
    conda:
        ENVIRONMENT
    params:
        script=RUN.script("upload"),
        hub=RUN.hub,
        arguments=RUN.upload_arguments,
    shell:
        "{params.script} {wildcards.repo:q} {params.arguments} -o {output:q} &> {log:q}"
