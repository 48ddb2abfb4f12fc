from ckptflow.cli import main

main(prog_name="ckptflow")
