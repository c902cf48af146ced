"""The one place that touches aiohttp's private parts. Each hook undoes a default that bites."""
