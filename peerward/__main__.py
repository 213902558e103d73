from peerward.cli import main

main()
