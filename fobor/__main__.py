from fobor.cli import main

main(prog_name="fobor")
