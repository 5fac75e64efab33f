from reid_dist.cli.main import run

run()
