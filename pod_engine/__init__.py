"""What both kinds of pod run: pages, scheduler, models and the engine loop. Internal."""
