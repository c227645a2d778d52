"""Turns Services, Ingresses and ConfigMaps into routes."""
