from draftwire_cli.main import main

main(prog_name="draftwire")
