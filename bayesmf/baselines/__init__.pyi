from .means import Biases as Biases
from .means import GlobalMean as GlobalMean
from .means import ItemMean as ItemMean
from .rbm import RBM as RBM
from .svd import SVD as SVD
from .thresholding import SVT as SVT
from .thresholding import WNNM as WNNM
