"""Alerts, posted to Slack or to any service that takes its incoming webhooks."""
