from trainport_worker.agent.startup import main

raise SystemExit(main())
