from .refinement import Refinement as Refinement
from .refinement import estimate_error as estimate_error
from .refinement import refine as refine
from .refinement import refine_frames as refine_frames
from .residuals import residual as residual
from .residuals import residual_norm as residual_norm
from .settings import Tuning as Tuning
