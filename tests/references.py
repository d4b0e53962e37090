"""The papers' algorithms in plain float64 NumPy, and a loop to run optimizers beside them."""

import jax
import numpy as np
import optax


def cocob_iterates(w1, grads, alpha=100.0, weight_decay=0.0):
    w = w1 = np.asarray(w1, float)
    bound, total, reward, theta = np.zeros((4, *w1.shape))
    iterates = []
    for grad in np.asarray(grads, float):
        c = -(grad + weight_decay * w)
        bound = np.maximum(bound, abs(c))
        total = total + abs(c)
        reward = np.maximum(reward + (w - w1) * c, 0)
        theta = theta + c
        with np.errstate(invalid="ignore"):
            bet = theta / (bound * np.maximum(total + bound, alpha * bound)) * (bound + reward)
        w = np.where(bound == 0, w1, w1 + bet)
        iterates.append(w)
    return np.array(iterates)


def bounded_iterates(w1, grads, bound):
    w = w1 = np.asarray(w1, float)
    total, reward, theta, iterates = bound, 0, 0, []
    for c in -np.asarray(grads, float):
        total = total + abs(c)
        reward = reward + (w - w1) * c
        theta = theta + c
        w = w1 + (2 / (1 + np.exp(-2 * theta / (total + bound))) - 1) / bound * (bound + reward)
        iterates.append(w)
    return np.array(iterates)


def kt_iterates(w1, grads, wealth=1.0):
    w = w1 = np.asarray(w1, float)
    coins, iterates = -np.asarray(grads, float), []
    for t, c in enumerate(coins, start=1):
        wealth = wealth + (w - w1) * c
        w = w1 + wealth * coins[:t].sum(0) / (t + 1)
        iterates.append(w)
    return np.array(iterates)


def plus_iterates(w1, grads, weight_decay=0.0):
    """docs/cocob-plus.md's rule for a vector, which has no whitening: each step's w and x."""
    w = x = z = w1 = np.asarray(w1, float)
    s, mean_s, squares, coins, iterates = 1e-4 * np.exp(np.log(abs(w1)).mean()), 0, 0, [], []
    least = s / 100
    for t, grad in enumerate(np.asarray(grads, float), start=1):
        newest = 9 / (t + 8)
        squares = np.maximum((1 - newest) * squares + newest * grad**2, grad**2 / 9)
        mean_s = (1 - newest) * mean_s + newest * s
        u = grad / np.sqrt(squares) + weight_decay * w
        coin, earlier = -(u * np.sqrt(squares)) @ (x - w1) / mean_s, np.linalg.norm(coins)
        coins.append(np.clip(coin, -10 * earlier, 10 * earlier) if earlier else coin)
        f = max((earlier + coins[-1]) / np.linalg.norm(coins), 0.5) if earlier else 1
        f = max(f, least / s)
        s *= f
        z = w1 + f * (z - w1) - s * u
        x = (1 - newest) * x + newest * z
        w = 0.75 * x + 0.25 * z
        iterates.append((w, x))
    return np.array(iterates).swapaxes(0, 1)


def pruned(weights, masks, count):
    """Sorts all survivors by (size, layer, index), and removes the first that may go."""
    masks, candidates = [np.array(mask) for mask in masks], []
    for layer, (w, mask) in enumerate(zip(weights, masks, strict=True)):
        flat = np.asarray(w, float).ravel()
        candidates += sorted((flat[i], layer, i) for i in np.flatnonzero(mask))[:-1]
    for _, layer, index in sorted(candidates)[:count]:
        masks[layer].flat[index] = False
    return masks


def run(tx, params, grad_of, inputs, project=lambda w: w):
    """Every iterate and the last state, where step t has gradient `grad_of(params, inputs[t])`."""

    def step(carry, x):
        params, state = carry
        updates, state = tx.update(grad_of(params, x), state, params)
        params = project(optax.apply_updates(params, updates))
        return (params, state), params

    (_, state), iterates = jax.lax.scan(step, (params, tx.init(params)), inputs)
    return iterates, state


def replay(tx, params, grads):
    return run(tx, params, lambda _, grad: grad, grads)
