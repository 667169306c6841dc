from farm.cli import main

main(prog_name="farm")
