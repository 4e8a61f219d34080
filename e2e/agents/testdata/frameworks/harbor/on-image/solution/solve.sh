#!/bin/sh
greet >greeting.txt
