"""Differentially private training, by DP-SGD (Abadi et al. 2016) with Opacus."""
