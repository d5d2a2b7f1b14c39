"""The ways in: each adapter translates one protocol into the router's request, and its answer back."""
