# Write one page on every result of the config.
rule summarise:
    input:
        FUNCTIONS.all_manifests,
    output:
        report(str(paths.REPORT), category="Conversions"),
    log:
        "logs/report.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=FUNCTIONS.command("report"),
        results=FUNCTIONS.reported_results,
        recipe=FUNCTIONS.report_recipe,
    shell:
        "{params.command} {params.results:q} -o {output:q} &> {log:q}"
