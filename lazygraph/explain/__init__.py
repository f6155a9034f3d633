"""Schedules as people read them: an account, shown as a terminal table or as a page."""
