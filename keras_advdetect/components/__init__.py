"""The parts of a guard that its detectors share: the denoiser, the views, the decoder and score fusion."""
