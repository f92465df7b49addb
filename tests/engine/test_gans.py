"""KFACOptimizer recognises the two nets of a GAN, and no other pair of models."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer.games import MIN_CONTRAST, contrast
from kfac_train.optimizer.state import MOMENTUM


def net(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def logistic(real, fake):
    return (F.softplus(-real) + F.softplus(fake)).mean()


class Game:
    """The usual loop. Each subclass differs from it in one habit."""

    def __init__(self, loss=logistic, **settings):
        self.loss, self.generator, self.critic = loss, net(4, 2), net(2, 1)
        self.of_generator, self.of_critic = self.optimizers(**settings)

    def optimizers(self, **settings):
        return [KFACOptimizer(own, **settings) for own in (self.generator, self.critic)]

    def critic_backward(self, real, fake):
        self.of_critic.zero_grad()
        self.loss(self.critic(real), self.critic(fake.detach())).backward()

    def generator_step(self, fake):
        self.of_generator.zero_grad()
        F.softplus(-self.critic(fake)).mean().backward()
        self.of_generator.step()

    def critic_step(self, fake):
        self.critic_backward(torch.randn(16, 2) + 1, fake)
        self.of_critic.step()

    def step(self):
        self.critic_step(fake := self.generator(torch.randn(16, 4)))
        self.generator_step(fake)

    def run(self, steps=5):
        for _ in range(steps):
            self.step()
        return self

    def roles(self):
        reports = [str(own.report()) for own in (self.of_generator, self.of_critic)]
        roles = "generator", "discriminator"
        return [[role for role in roles if f"the {role} of a GAN" in own] for own in reports]


class GeneratorFirst(Game):
    def step(self):
        self.generator_step(fake := self.generator(torch.randn(16, 4)))
        self.critic_step(fake)


class TwoBackwardPasses(Game):
    def critic_backward(self, real, fake):
        self.critic.zero_grad()
        F.softplus(-self.critic(real)).mean().backward()
        F.softplus(self.critic(fake.detach())).mean().backward()


class OneCall(Game):
    def critic_backward(self, real, fake):
        loss = self.loss(*self.critic(torch.cat([real, fake.detach()])).chunk(2))
        self.of_critic.zero_grad()
        loss.backward()


class NothingDetached(Game):
    def critic_backward(self, real, fake):
        self.of_critic.zero_grad()
        self.loss(self.critic(real), self.critic(fake)).backward(retain_graph=True)


class FrozenCritic(Game):
    def generator_step(self, fake):
        self.critic.requires_grad_(False)
        super().generator_step(fake)
        self.critic.requires_grad_(True)


class OnlyOwnGradients(Game):
    def generator_step(self, fake):
        self.of_generator.zero_grad()
        F.softplus(-self.critic(fake)).mean().backward(inputs=list(self.generator.parameters()))
        self.of_generator.step()


class OneModule(FrozenCritic):
    """As in Lightning."""

    def optimizers(self):
        self.both = nn.ModuleList([self.generator, self.critic])
        return [KFACOptimizer(own.parameters()) for own in self.both]


class FiveCriticSteps(Game):
    def critic_backward(self, real, fake):
        super().critic_backward(real, fake)
        between = real.lerp(fake.detach(), 0.5).requires_grad_()
        [slopes] = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        (slopes.norm(dim=1) - 1).square().mean().backward()

    def step(self):
        for _ in range(4):
            self.critic_step(self.generator(torch.randn(16, 4)))
        super().step()


class Compiled(Game):
    def optimizers(self):
        nets = self.generator, self.critic
        self.generator, self.critic = (torch.compile(own, backend="aot_eager") for own in nets)
        return super().optimizers()


@pytest.mark.parametrize("habit", [Game, OneModule, *Game.__subclasses__()])
def test_both_nets_are_recognised_however_the_loop_is_written(habit):
    assert habit().run(9).roles() == [["generator"], ["discriminator"]]


@pytest.mark.parametrize(
    "loss",
    [
        lambda real, fake: (F.relu(1 - real) + F.relu(1 + fake)).mean(),
        lambda real, fake: ((real - 1).square() + (fake + 1).square()).mean(),
        lambda real, fake: (fake - real).mean(),
    ],
)
def test_they_are_recognised_under_other_losses(loss):
    assert Game(loss).run().roles() == [["generator"], ["discriminator"]]


@pytest.mark.parametrize(("weight", "role"), [(1e-3, []), (1e3, ["generator"])])
@pytest.mark.parametrize(("habit", "after_layers"), [(Game, nn.Tanh()), (OneModule, nn.Identity())])
def test_a_net_that_mostly_follows_another_loss_is_no_generator(weight, role, habit, after_layers):
    class Restoration(habit):
        def generator_step(self, fake):
            self.of_generator.zero_grad()
            adversarial = F.softplus(-self.critic(fake)).mean()
            (F.mse_loss(fake, torch.randn(16, 2)) + weight * adversarial).backward()
            self.of_generator.step()

    game = Restoration()
    game.generator.append(after_layers)
    assert game.run(9).roles() == [role, ["discriminator"]]


@pytest.mark.parametrize("habit", [Game, OneModule])
def test_a_generator_that_matches_the_discriminator_s_features_is_recognised(habit):
    class Matching(habit):
        def generator_step(self, fake):
            self.of_generator.zero_grad()
            features = self.critic[:2](fake)
            adversarial = F.softplus(-self.critic[2](features)).mean()
            (adversarial + 100 * features.square().mean()).backward()
            self.of_generator.step()

    assert Matching().run(9).roles() == [["generator"], ["discriminator"]]


def test_a_second_loss_inside_the_generator_does_not_hide_it():
    class Regularised(Game):
        def generator_step(self, _):
            self.of_generator.zero_grad()
            code = self.generator[:2](torch.randn(16, 4))
            adversarial = F.softplus(-self.critic(self.generator[2](code))).mean()
            (adversarial + 100 * code.square().mean()).backward()
            self.of_generator.step()

    assert Regularised().run(9).roles() == [["generator"], ["discriminator"]]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_tiny_batches_that_accumulate_have_no_contrast(size):
    assert contrast(torch.randn(64, 1, size)) == 0


def test_no_graph_outlives_its_backward_pass():
    """Some versions of torch crash if the nodes of a freed graph are read."""
    model = net(2, 1)
    optimizer = KFACOptimizer(model)
    inputs = torch.randn(16, 2, requires_grad=True)
    model(inputs).sum().backward()
    inputs = weakref.ref(inputs)
    gc.collect()
    assert inputs() is None
    optimizer.zero_grad()


def test_an_actor_and_its_critic_are_no_gan():
    """Without momentum and the boost, a critic's values could not grow fast enough."""

    def of_values(first, second):
        values = torch.cat([first, second])
        return F.mse_loss(values, torch.randn_like(values) - 1)

    assert Game(of_values).run(21).roles() == [[], []]


def test_two_parts_of_a_reward_model_are_no_gan():
    game = Game()
    optimizers = game.of_generator, game.of_critic
    for _ in range(5):
        for optimizer in optimizers:
            optimizer.zero_grad()
        for _ in range(2):  # Their gradients accumulate.
            logistic(*game.critic(game.generator(torch.randn(32, 4))).chunk(2)).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert game.roles() == [[], []]


def test_a_search_for_adversarial_examples_is_no_gan():
    game = Game()
    for _ in range(5):
        change = torch.zeros(16, 2, requires_grad=True)
        game.critic(torch.randn(16, 2) + change).sum().backward()
        game.critic_step(change.grad.sign())
    assert game.roles() == [[], []]


def test_a_later_optimizer_does_not_inherit_a_finding():
    game = Game().run(1)
    game.critic_step(torch.randn(16, 2))
    game.of_generator.close()
    game.of_generator = KFACOptimizer(game.generator)
    game.generator(torch.randn(16, 4)).square().mean().backward()
    game.of_generator.step()
    assert game.roles() == [[], ["discriminator"]]


@pytest.mark.parametrize("count", [2, 8, 16, 64])
def test_random_signs_have_no_contrast(count):
    assert max(contrast([own]) for own in torch.randn(300, 1, count)) <= MIN_CONTRAST


def test_the_matrices_forget_earlier_gradients_unless_a_momentum_is_given():
    for betas, has_momentum in (((0.8, 0.99), False), ((0.5, 0.99), True)):
        game = Game(betas=betas).run()
        weight = game.generator[0].weight
        momentum = game.of_generator.state[weight][MOMENTUM]
        assert torch.allclose(momentum, weight.grad, atol=1e-7) != has_momentum


def test_a_resumed_gan_goes_on_exactly():
    first, second = Game(total_steps=30).run(10), Game(total_steps=30)
    for name in ("generator", "critic", "of_generator", "of_critic"):
        getattr(second, name).load_state_dict(copy.deepcopy(getattr(first, name).state_dict()))
    for game in (first, second):
        torch.manual_seed(1)
        game.run(15)
    assert torch.equal(first.generator[0].weight, second.generator[0].weight)


def test_a_dropped_gan_is_freed():
    game = Game().run(2)
    weights = [weakref.ref(own[0].weight) for own in (game.generator, game.critic)]
    del game
    for _ in range(2):
        gc.collect()
    assert [weight() for weight in weights] == [None, None]
