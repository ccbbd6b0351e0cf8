"""Writes the prompts that the figures in docs/drafters.md were trained on, from templates.

    python benchmarks/training_prompts.py > prompts.jsonl

benchmarks/unseen_prompts.jsonl, which the drafters are measured on, shares no template with them.
"""

import json
import re
from random import Random

COUNT = 4000
WORDS = {
    "subject": "photosynthesis, inflation, volcanoes, vaccines, gravity, the water cycle, "
    "machine learning, democracy, black holes, evolution, electricity, the internet, DNA, "
    "climate change, supply and demand, earthquakes, sleep, memory, encryption, recycling, jazz, "
    "the Roman Empire, the French Revolution, ancient Egypt, the Cold War, the Renaissance, "
    "the printing press, solar power, coral reefs, the immune system, quantum mechanics, "
    "probability, cloud computing, relational databases, taxation, free trade, urban planning, "
    "stoicism, Buddhism, Greek myths, modern art, opera, chess, football, meditation, nutrition, "
    "bacteria, glaciers, hurricanes, the moon, satellites, nuclear energy, compound interest, "
    "advertising, social media, human rights, the industrial revolution, rainforests, "
    "whales, bird migration, operating systems, calculus, linguistics, copyright, the human heart, "
    "chemical bonds, radio waves, the stock market, public health, cinema, architecture, farming",
    "activity": "learn a language, bake bread, run a marathon, save money, start a small business, "
    "write a novel, grow tomatoes, prepare for an interview, train a puppy, paint a room, "
    "study for an exam, give a speech, reduce stress, buy a used car, plan a wedding, "
    "lead a team, debug a program, take better photos, play the guitar, cook rice, make friends, "
    "change a tyre, negotiate a salary, secure a laptop, move house, build a website, "
    "write an essay, host a dinner, lose weight safely, organize a desk, teach a child to read",
    "person": "a nurse, a retired sailor, a young inventor, a detective, a shy robot, a teacher, "
    "an astronaut, a baker, two sisters, a stray cat, a pirate, a violinist, a farmer, a wizard, "
    "a taxi driver, a librarian, a scientist, a king, a lost child, an old dragon, a journalist",
    "place": "Tokyo, Paris, Cairo, Brazil, New York, India, Iceland, Kenya, Rome, Australia, "
    "Mexico, London, Canada, China, Germany, Peru, a desert, a small village, a space station",
    "reader": "a beginner, a ten-year-old, a university student, a busy manager, my grandmother",
    "recipient": "my manager, a customer, my landlord, a professor, a colleague, an old friend, "
    "a supplier, the city council, a new employee",
    "matter": "a delayed order, a day off, a job opening, a broken heater, a missed meeting, "
    "a refund, next quarter's budget, a project deadline, their help last week, a price rise",
    "language": "Python, Python, Python, JavaScript, Java, C++, Go",
    "routine": "reverses a string, checks whether a number is prime, computes a factorial, "
    "finds the largest item of a list, counts the words in a text, does a binary search, "
    "removes duplicates from a list, reads a CSV file, sorts a list of records by age, "
    "computes Fibonacci numbers, validates an email address, flattens a nested list, "
    "multiplies two matrices, converts Celsius to Fahrenheit, implements a stack, "
    "finds the median of some numbers, traverses a binary tree, sums the even numbers in a range",
    "goods": "apples, books, tickets, pencils, chairs, marbles, cakes, shirts, stamps, bottles",
    "name": "Maria, Tom, Aisha, Chen, Olga, David, Priya, Sam, Lucia, Kofi",
    "dish": "pancakes, a vegetable soup, a chicken curry, a chocolate cake, fried rice, a salad",
    "tongue": "French, German, Spanish, Italian",
    "event": "opened a new library, reported record sales, cancelled its annual festival, "
    "announced a plan to cut pollution, was hit by heavy floods, won a national award",
    "sentence": "The meeting was moved to Friday because the room was busy., "
    "I have never seen such a beautiful garden., Our team dont have no time for this., "
    "The product broke after two days and nobody answered my calls., "
    "She walked home slowly and thought about the future., Prices rose sharply last year.",
    "count": "three, four, five, six, ten",
    "number": ", ".join(map(str, range(2, 60))),
}
TEMPLATES = """\
What should I know about {subject}?
Explain {subject} to {reader}.
Give me a short overview of {subject}.
Why do people care about {subject}?
List {count} facts about {subject}.
What is the connection between {subject} and {subject}?
Compare {subject} with {subject}.
What are some common misconceptions about {subject}?
Write {count} quiz questions on {subject}, with answers.
Write the introduction of an essay on {subject} for {reader}.
How has our view of {subject} changed over time?
Write a short poem about {subject}.
How do I {activity}?
Give {reader} {count} tips on how to {activity}.
I want to {activity}, but I have little time. What do you suggest?
What mistakes do people make when they {activity}?
Make a {count}-step plan to {activity}.
Is it harder to {activity} or to {activity}? Why?
Tell a story about {person} in {place}.
Write a dialogue between {person} and {person}.
Pretend that you are {person}, and tell me what you think of {subject}.
Write a diary entry by {person} who is trying to {activity}.
Describe {place} to someone who has never been there.
Suggest a {count}-day trip to {place}.
What is daily life like in {place}?
Write an email to {recipient} about {matter}.
Draft a polite message from {name} to {recipient} concerning {matter}.
Write a {language} function that {routine}.
Show me {language} code that {routine}, and explain it.
How would you test a {language} program that {routine}?
{name} has {number} {goods} and buys {number} more. How many are there now? Show your steps.
A shop sells {goods} at ${number} each. {name} buys {number}. What is the total cost?
Solve {number}x + {number} = {number}, step by step.
Find the area and perimeter of a rectangle that is {number} by {number} metres.
Give me a recipe for {dish} for {count} people.
Translate into {tongue}: {sentence}
Rewrite this for {reader}, and say what you changed: {sentence}
Write a news report: a town in {place} {event}.
Summarize and comment: a town in {place} {event}. {name}, who studies {subject}, was surprised.
""".splitlines()


def main() -> None:
    random, prompts = Random(0), {}
    while len(prompts) < COUNT:
        template = random.choice(TEMPLATES)
        prompts[re.sub(r"{(\w+)}", lambda m: random.choice(WORDS[m[1]].split(", ")), template)] = 1
    # Small templates run out of new prompts first, so the order is mixed again.
    for prompt in random.sample(list(prompts), COUNT):
        print(json.dumps({"prompt": prompt}))


if __name__ == "__main__":
    main()
