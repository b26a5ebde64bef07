"""The change of a layer's weights that best makes up for the errors in its inputs."""

import torch
from torch import Tensor

from .rounding import Moments

_RIDGE = 100  # times the energy of a row's errors
_LEAST_GAIN = 0.003  # of the error in the layer's outputs


class Regression:
    """A ridge regression from the rows that a layer gets to what its outputs lack. `moments` are those of the rows.

    It keeps two halves of the samples apart, which shows how much of the fit is chance.
    """

    def __init__(self, weight: Tensor, groups: int) -> None:
        self.moments = Moments(groups, weight[0].numel())
        self._weight = self.moments.split(weight.detach().float().flatten(1))
        self._cross_products, self._sums = (
            torch.zeros(2, *self._weight.mT.shape),
            torch.zeros(2, *self._weight.shape[:2]),
        )
        self._noise, self._lack, self._half = torch.zeros(len(self._weight)), 0.0, 0

    def add(self, exact: Tensor, rounded: Tensor, importance: Tensor) -> None:
        """Adds the rows of one sample, as they are in floats and after all earlier rounding."""
        importance = importance / importance.mean()
        self.moments.add(rounded, importance)
        errors = self.moments.grouped(exact - rounded)
        lack = errors @ self._weight.mT
        weighted = lack * importance[:, None]
        self._cross_products[self._half].baddbmm_(self.moments.grouped(rounded).mT, weighted)
        self._sums[self._half] += weighted.sum(1)
        self._noise += errors.square().sum(2) @ importance
        self._lack, self._half = self._lack + float((lack * weighted).sum()), 1 - self._half

    def fitted(self, has_bias: bool) -> Tensor | None:
        """Returns the new weights, less the share of the change that is chance, or None if they gain too little."""
        moments, lack = self.moments, self._lack
        squares, (first, second) = moments.hessian.clone(), self._cross_products
        if has_bias:  # which takes the means
            centre = moments.sums[..., None] / moments.count
            squares -= centre * moments.sums[:, None]
            first, second = self._cross_products - centre * self._sums[:, :, None]
            lack -= float(self._sums.sum(0).square().sum()) / moments.count
        diagonal = squares.diagonal(dim1=1, dim2=2)
        diagonal += (_RIDGE * self._noise / moments.count + 1e-5 * diagonal.mean(1) + 1e-20)[:, None]
        factor, failed = torch.linalg.cholesky_ex(squares)
        fit, chance = (torch.linalg.solve_triangular(factor, first + term, upper=False) for term in (second, -second))
        share = 1 - chance.square().sum() / (explained := fit.square().sum())
        if failed.any() or not (share > 0 and share**2 * explained > _LEAST_GAIN * lack):
            return None
        return moments.join(self._weight + share * torch.linalg.solve_triangular(factor.mT, fit, upper=True).mT)
