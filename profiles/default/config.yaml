# Snakemake finds this profile beside the Snakefile. Its keys win over those of --profile.
cores: all
keep-going: true  # one bad model does not stop the others
rerun-incomplete: true
nolock: true  # the workflow takes a lock that a killed run cannot leave behind
scheduler: greedy  # the default starts a solver for each step
max-checksum-file-size: 0  # an equal record must not stand for equal weights
