from jaxcl.cli import main

main()
