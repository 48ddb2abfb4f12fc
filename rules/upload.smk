# Push a repo's verified results as one commit.
rule upload:
    input:
        FUNCTIONS.repo_results,
    output:
        str(paths.receipt("{repo}")),
    log:
        "logs/{repo}.upload.log",
    localrule: True  # compute nodes are often offline
    conda:
        ENVIRONMENT
    params:
        command=FUNCTIONS.command("upload"),
        hub=FUNCTIONS.hub,
        arguments=FUNCTIONS.upload_arguments,
    shell:
        "{params.command} {wildcards.repo:q} {params.arguments} -o {output:q} &> {log:q}"
