from freezecli.cli import run

run()
