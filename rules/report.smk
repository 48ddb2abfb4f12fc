# Write one page on every result of the config.
rule summarise:
    input:
        RUN.all_results(),
    output:
        report(str(places.REPORT), category="Conversions"),
    log:
        "logs/report.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=RUN.script("report"),
        results=list(RUN.matrix.results),
    shell:
        "{params.script} {params.results:q} -o {output:q} &> {log:q}"
