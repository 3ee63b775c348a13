from moe_fuse.cli import main

main()
