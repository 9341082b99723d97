"""The engine: compiled training and evaluation, mapped over lanes and spread over devices."""
