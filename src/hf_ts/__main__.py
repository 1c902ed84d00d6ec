"""`python -m hf_ts`, which `accelerate launch -m hf_ts` needs."""

from hf_ts.cli.main import main

main()
