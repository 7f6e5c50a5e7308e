"""The one decode loop, and the policies around it."""
