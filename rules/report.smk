rule summarise:
    input:
        RUN.all_results(),
    output:
        report(str(places.REPORT), category="Conversions"),
    log:
        "logs/report.log",
    """Write one page on every result of the config."""
    localrule: True
    conda:
        ENVIRONMENT
    params:
        results=list(RUN.matrix.results),
    shell:
        "{RUN.scripts}report.py {params.results:q} -o {output:q} &> {log:q}"
