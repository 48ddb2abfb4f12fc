# Swap the verified build into results/. `update` keeps the previous result whole until that moment.
rule publish:
    input:
        FUNCTIONS.verified_build,
    output:
        update(str(RESULT.manifest)),
        str(RESULT.verification),
    log:
        "logs/{model}/{format}/{dtype}/publish.log",
    priority: 3
    retries: 0
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=FUNCTIONS.command("publish"),
    shell:
        "{params.command} {input:q} &> {log:q}"


# Remove what a killed run staged for results that are no longer to be built.
rule tidy:
    output:
        temp(touch(str(TIDIED))),
    log:
        "logs/tidy.log",
    priority: 3
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=FUNCTIONS.command("tidy"),
        results=FUNCTIONS.leftovers,
    shell:
        "{params.command} {params.results:q} &> {log:q}"
