"""ATen's operators, mapped onto the builder's. Importing a family enters it in `table`."""

from . import activations as activations
from . import arithmetic as arithmetic
from . import attention as attention
from . import batch_norms as batch_norms
from . import checks as checks
from . import class_losses as class_losses
from . import convolutions as convolutions
from . import creation as creation
from . import ctc as ctc
from . import draws as draws
from . import elementary as elementary
from . import embeddings as embeddings
from . import indexing as indexing
from . import logic as logic
from . import losses as losses
from . import norms as norms
from . import pools as pools
from . import products as products
from . import recurrent as recurrent
from . import reductions as reductions
from . import resampling as resampling
from . import scalars as scalars
from . import special as special
from . import spreads as spreads
from . import subscripts as subscripts
from . import views as views
