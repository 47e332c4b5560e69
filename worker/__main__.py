from worker.agent.startup import main

raise SystemExit(main())
