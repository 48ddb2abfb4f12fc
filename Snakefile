# Converts the models of a config and proves each result right. See docs/workflow.md.
from snakemake.utils import min_version

min_version("9.27")


include: "rules/common.smk"
include: "rules/download.smk"
include: "rules/load.smk"
include: "rules/remap.smk"
include: "rules/save.smk"
include: "rules/verify.smk"
include: "rules/publish.smk"
include: "rules/report.smk"
include: "rules/upload.smk"


# Each result is named here too: Snakemake would not miss one behind an existing report.
rule convert_all:
    default_target: True
    input:
        FUNCTIONS.all_manifests,
        FUNCTIONS.tidying,
        str(paths.REPORT),


rule upload_all:
    input:
        rules.convert_all.input,
        FUNCTIONS.all_receipts,
