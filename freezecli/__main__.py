from freezecli.cli import main

main(prog_name="freezecli")
