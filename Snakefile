# Converts the models of a config and proves each result right. See docs/configuration.md.
from snakemake.utils import min_version

min_version("9.27")


include: "rules/common.smk"
include: "rules/download.smk"
include: "rules/load.smk"
include: "rules/remap.smk"
include: "rules/save.smk"
include: "rules/verify.smk"
include: "rules/report.smk"
include: "rules/upload.smk"


# Each result is named here too: Snakemake would not miss one behind an existing report.
rule convert_all:
    default_target: True
    input:
        RUN.all_results(),
        str(places.REPORT),


rule upload_all:
    input:
        RUN.all_results(),
        str(places.REPORT),
        RUN.all_receipts(),
