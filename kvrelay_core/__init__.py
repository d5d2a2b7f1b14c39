"""What the router and the pods share, without torch. Internal."""
